"""The network: backbone, gates and vocabulary operations. It needs only torch, numpy and the specs."""
