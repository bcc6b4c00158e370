"""One file per protocol, with its prompts and parts beside it. `catalog.py` lists them."""
