"""The LMI schema, and TGI's, from which it comes."""
