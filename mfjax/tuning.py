"""Constants that were fitted to one machine: an x86-64 CPU with two cores, under JAX 0.10 or 0.12.

Each group names the job of `python -m benchmarks` to set it by, and the rows of the matrix.
"""

# These change only the speed.

# matrix, "grid". Arithmetic is several times slower if a length is no multiple of `LANES`.
LANES = 8
SCATTER_COST = 4  # of one scattered entry, in gathered ones
MAX_GATHERED = 16  # neighbours of a vertex; the others are scattered
MAX_FOLDED = 32  # rows that are reduced by halving

# matrix, "TAP".
MAX_DOT_LENGTH = 1024  # past which a sum of products beats a matrix product
SLOW_TRANSPOSE = 128  # spins, from which a transposition costs as much as several steps
MAX_HOST_CHECK = 2**16  # couplings, up to which NumPy beats a dispatch and its compilation

# tap and straggler.
FEW_MEMBERS, FEW_BYTES = 4, 3 * 2**12  # of a chunk whose members share little
CACHE_BYTES = 3 * 2**17  # of a chunk's own inputs, so that all that a step touches stays in L2
NARROWING = 8  # a chunk stops when all but one in this many of its members have
THREAD_BYTES = 2**21  # of workspace, from which a share of a batch is worth a thread

# competition_speed.
SMALL_GROUP = 2048  # table entries, below which padding is cheaper than a kernel of one's own

# matrix, "Adaptive TAP". Halving does the least work, and a loop keeps the program short.
SMALL_MATRIX = 31  # rows that are eliminated one by one
PANEL, PANELLED_SIZES = 48, range(129, 513)

# matrix, "Sampling" and "Exact".
SWEEP_BLOCK = 16  # dense spins whose fields come from one matrix product
SWEEP_TILE_COST = 200  # of a tile of a sparse sweep, in ends
MAX_FUSED_ENDS = 8  # of a variable in a tile, past which they are gathered apart
BLOCK_ENTRIES = 2**18  # that are enumerated at once

# dense_crf and mutations. A lattice is compiled for a few sizes, each this many times the last.
SMALLEST_LATTICE, LATTICE_GROWTH = 2048, 3
MAX_SPLATTED = 64  # columns, past which XLA no longer compiles their loop as one function
LOOKUP_STATES, LOOKUP_SIZE = 8, 256  # of a variable and in all, from which lookups beat products
MAX_AXES, LEADING_AXES = 512, 64  # of the correlations: past the first, only the leading are found
FUSED_GATHERS = 16  # of rows, that one kernel adds up
FEW_TERMS = 2**16  # of all the edges' tables, below which no quicker form is compiled

# These also choose the default method. Work is counted in enumerated states, of about 2 ns.

# choice.
WORK_A_SECOND = 5 * 10**8
UPDATE_WORK, GATHER_WORK = 3, 0.3  # of a sweep, for each state and for each message
SPIN_WORK, MESSAGE_WORK = 150, 30  # of a solve by TAP and by belief propagation
INVERSE_WORK = 1000, 3  # of a solve by adaptive TAP, for each of N² and N³
MIN_DENSE_SIZE = 16  # spins, from which a crowded graph counts as dense

# contraction.
TERM_WORK = 12  # of one term of a small join
ROW_COST, TILE_COST = 2, 64  # of their schedule, in entries
LEVEL_TERMS = 200  # that take as long as to wait for the join before
ENTRY_WORK, PRODUCT_WORK, MAX_PLUS_WORK = 4, 1 / 32, 1 / 2  # of a large join's entries and terms
UNROLLING_WORK = 2**21  # that a join must save to be compiled alone: a fortieth of what that takes
ORDERING_WORK = 2**14  # of a greedy order, for each variable
ROUND_WORK, ROTATION_WORK = 2**14, 8  # of a round of annealing, and for each of its joins
SLIGHT_WORK = 2**16  # which is not worth a plan
COMPILATION_WORK = 2**29  # past which a batch gets a plan of its own for its observed variables
