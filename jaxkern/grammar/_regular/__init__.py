"""Regular languages over Unicode characters, in which the front ends describe text."""
