"""Tables of 8 or 4 bits an element, for serving."""
