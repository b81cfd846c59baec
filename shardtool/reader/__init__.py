"""The reader: arithmetic and local reads, with no network, locks or shared memory."""
