"""How a model embeds, classifies or reranks, by its sentence-transformers files.

The torch and vLLM engines share this, so they agree. sentence-transformers is never imported.
"""
