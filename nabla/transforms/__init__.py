"""The function transforms. Pytrees end here: the interpreters below see flat lists."""
