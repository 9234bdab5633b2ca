"""Judging a model module by module, each call on the operands that it really got.

`fn` is recorded once, with the places where tensors cross its modules' boundaries (`outline`).
The backend's tensors are paired with those places (`boundaries`). Each is then the output of an
ordinary small program that starts from the tensors before it (`pieces`), and goes through the
same trial as any other result (`inspection`).
"""
