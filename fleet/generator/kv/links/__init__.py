"""The `nixl` and `nccl` transports, whose pages move through a library.

A transfer's control messages still have a TCP connection of their own. Its pages go over the pair's link: one
lasting, authenticated connection between a decode and a prefill generator, with one communicator of the library.
The link carries the communicator's set-up, puts the pages of all the pair's transfers in one order, and by closing
tells either side to drop the communicator.
"""
