# Adds to the library's sources.
