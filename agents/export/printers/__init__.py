"""The traced graph as one source file that needs no runtime: in Python, C or GDScript."""
