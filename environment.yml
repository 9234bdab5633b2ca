# micromamba create -f environment.yml && micromamba run -n accuracy accuracy report
name: accuracy
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu=2.13
  - numpy
  - mpmath
  - python-flint
  - numba
  - pandas
  - pyarrow
  - matplotlib-base
  - ipywidgets
  - ipykernel
  - jupyterlab
  - papermill
  - nbconvert-core
  - nbformat
  - jinja2
  - nh3
  - pyyaml
  - typer
  - tqdm
  - distributed
  - cloudpickle
  - psutil
  - filelock
  - webencodings
  - safetensors
  - pip
  - pip:
      - --editable .
