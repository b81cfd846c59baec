"""From the locations that a user names to samples, in four jobs:

listing    expands each location to files
finding    makes a `Source` of them: its splits, its format, its classes and its doubts
survey     counts its samples and finds what is wrong with them, which `indexing` turns into an index.
           A saved index keeps the `scans` of its files.
stream     reads them as batches of `samples`, whose `keys` and `content` can be hashed, and adds what lies
           `beside` them
"""
