"""From scalar terms to LLVM IR and machine code. Every back end emits through these."""
