"""sentence-transformers, with one entry per sentence: python examples/recipes/sentence_rows.py"""

from sentence_transformers import SentenceTransformer

import servecore as sc

cache = sc.Cache("32MiB", policy="learned")
model = cache.wrap(SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"))

if __name__ == "__main__":
    for batch in (["A cat sat.", "It rains."], ["It rains.", "Où est la gare ?", "A cat sat."]):
        vectors, stats = model.encode(batch), cache.stats()
        print(f"{vectors.shape} vectors; so far hits={stats.hits}, misses={stats.misses}")
