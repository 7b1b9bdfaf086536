# conda env create -f environment.yml && conda activate weedrepro && python run_all.py
name: weedrepro
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.14.2,<3.15
  - pip
  - pip:
      - -c constraints.txt
      - -e .
