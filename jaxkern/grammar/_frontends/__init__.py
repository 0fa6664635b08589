"""A front end for each notation. Each gives an NFA, or a regular language to encode as one."""
