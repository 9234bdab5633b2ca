"""`python -m accuracy.studies.atlas`."""

from accuracy.studies.atlas import main

if __name__ == "__main__":
    main()
