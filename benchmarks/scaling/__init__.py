"""How compile time and memory grow with the layers of a program."""
