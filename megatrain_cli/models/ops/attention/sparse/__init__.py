"""Attention in which each query sees only some of its document's earlier keys."""
