"""Loaders and trainers that we do not own, one module for each library.

They tell a sampler or a collator nothing, so these modules read their state, and the call stack as a last
resort. Our own loaders are told everything and do not come here for it.
"""
