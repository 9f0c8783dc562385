"""The file format of Programs: the frame of a file, and Programs as JSON."""
