"""Run the whole paper. Fetches Python 3.14 if it is missing, and installs the dependencies into .venv.

python run_all.py            run the demo
python run_all.py --test     run the tests (further options go to pytest)
python run_all.py --lab      open JupyterLab
python run_all.py OPTIONS    the same as: weedrepro run OPTIONS
"""

import sys

# This file keeps to syntax that Python 2 can parse, so that every interpreter reaches this check.
if sys.version_info < (3, 10):
    python_version = sys.version.split()[0]
    sys.exit("run_all.py needs Python 3.10 or newer, and this is Python " + python_version + ". Nothing was installed.")

if __name__ == "__main__":
    from weedrepro.launcher import main

    sys.exit(main())
