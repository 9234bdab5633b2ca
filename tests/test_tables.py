"""Results show themselves in a terminal and in a notebook from one description."""

import accuracy
from accuracy.tables import Shown, Table


class Hostile(Shown):
    def _blocks(self):
        return "<i>\x1b[2J", "", Table(["a"], [[0.123456]], "<b>"), Table(["b"], [["$x$"]]), "end"


def test_both_forms_hold_every_block_and_no_text_can_steer_them():
    assert repr(Hostile()) == "<i>\\x1b[2J\n<b>\na\n0.1235\n\nb\n$x$\nend"
    page = Hostile()._repr_html_()
    assert all(text in page for text in ("&lt;i&gt;", "&lt;b&gt;", "0.1235", "$x$", "end"))
    assert page.count("mathjax_ignore") == 4


def test_no_result_hides_its_tables_behind_the_repr_of_a_dataclass():
    kinds = [x for name in accuracy.__all__ if isinstance(x := getattr(accuracy, name), type)]
    shown = [kind for kind in kinds if issubclass(kind, Shown)]
    assert accuracy.Comparison in shown
    for kind in shown:  # which grows by their subclasses
        assert kind.__repr__ is Shown.__repr__, kind
        shown += kind.__subclasses__()
