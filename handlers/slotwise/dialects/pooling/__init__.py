"""The schemas for embeddings, classification and reranking."""
