"""All that reads jaxprs or sets compiler flags. `switch.py` turns off whatever is there only for speed."""
