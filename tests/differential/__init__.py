"""Random graphs against an independent reference. `python -m differential --help`, from tests/, runs many."""
