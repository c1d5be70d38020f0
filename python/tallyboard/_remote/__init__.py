"""Log directories that are URLs: records go to a local spool, and a thread uploads them.

Imports go one way: uploader -> transfer -> objects -> spool, store -> locks, urls.
"""
