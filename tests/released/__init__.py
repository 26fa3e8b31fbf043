"""What commit 40a91a6 released, seen from outside. Later code must pass these tests unedited.

A reply may gain keys, an error message may gain words around it, and a list of names may grow.
"""
