"""FlashAttention for CPUs, in Numba, for float32, bfloat16 and float16.

Each file uses only those below it in this list.

    repeat                      running a small call again on other tensors of the same layout
    calls                       the entry points: cut a call into tasks and launch its kernel
    forward, decode             the kernels of the forward pass
    backward_tasks, backward    the kernel of the backward pass: its tasks, and one tile of those
    softmax                     the kernel of `masked_softmax`
    score_mod/                  compiling a score function into a pass that the kernels call
    tiles                       the matrix products of a tile that both passes share
    scores                      what changes a block's scores, and the derivative of that
    sums                        where results are summed over blocks, without losing accuracy
    blocks                      walking the plan
    scratch, arguments          a thread's own memory; the record that describes a call
    matmul, matrix, prefetch    the matrix product; copies to and from scratch; fetching ahead
    threads                     running a kernel on PyTorch's threads
    dtypes, simd, codegen       a vector type for Numba, made of LLVM instructions
    host                        what the machine offers

Compiled code holds no arrays. It works on addresses, which are integers, and every stride is in
bytes. A *lane* is one of the float32s in a vector.
"""
