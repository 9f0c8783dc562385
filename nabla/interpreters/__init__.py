"""One interpreter per transform. They see flat lists of raw values.

They know a primitive by its rules and traits alone, but for the few that they apply themselves.
"""
