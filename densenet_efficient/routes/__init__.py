"""The routes by which a dense block can run. `choose.py` lists them and picks one for each call."""
