"""From a kernel's graph to loop nests over scalar terms. Every back end starts from these."""
