"""One interpreter per transform. They see flat lists of raw values, and no particular primitive."""
