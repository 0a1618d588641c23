"""Mean field inference and Boltzmann machine learning in JAX."""

# Each name loads on first use, so that the command can answer --help without importing JAX.
lazy from mfjax.dca.family import Family, contacts, fit_family
lazy from mfjax.dca.mutations import mutation_effects
lazy from mfjax.errors import ConvergenceWarning, TooLargeError
lazy from mfjax.inference import fixed_point_map, free_energy, infer, plefka_terms
lazy from mfjax.interactions.base import Interaction
lazy from mfjax.interactions.sums import Sum
lazy from mfjax.interactions.system import System
lazy from mfjax.io import load, save
lazy from mfjax.io.alignment import Alignment, load_alignment
lazy from mfjax.io.evidence import load_evidence
lazy from mfjax.io.table import load_table
lazy from mfjax.learning.data import Table
lazy from mfjax.learning.fitting import fit
lazy from mfjax.learning.imputation import impute
lazy from mfjax.learning.inversion import Inversion, invert
lazy from mfjax.learning.likelihood import log_likelihood, pseudo_log_likelihood
lazy from mfjax.learning.report import Fit, StandardErrors
lazy from mfjax.learning.training import Training, TrainState, train
lazy from mfjax.maximising import Mode, mode
lazy from mfjax.methods.adaptive_tap import AdaptiveTAP
lazy from mfjax.methods.base import Method, Result
lazy from mfjax.methods.bethe import Bethe, TreeReweighted
lazy from mfjax.methods.edge_deletion import EdgeDeletion
lazy from mfjax.methods.exact.method import Exact
lazy from mfjax.methods.gibbs.method import Gibbs
lazy from mfjax.methods.mean_field import MeanField
lazy from mfjax.methods.mixtures.clamped import Clamped
lazy from mfjax.methods.mixtures.phases import Phases
lazy from mfjax.methods.mixtures.restarted import Restarted
lazy from mfjax.methods.plefka.method import TAP, Naive, Plefka
lazy from mfjax.models.base import Model
lazy from mfjax.models.dbm import DBM
lazy from mfjax.models.dense_crf import DenseCRF
lazy from mfjax.models.factor_graph import FactorGraph
lazy from mfjax.models.higher_order_ising import HigherOrderIsing
lazy from mfjax.models.ising import Ising
lazy from mfjax.models.low_rank_ising import LowRankIsing
lazy from mfjax.models.matchings import Matchings
lazy from mfjax.models.potts import Potts
lazy from mfjax.models.rbm import RBM
lazy from mfjax.models.sparse_ising import SparseIsing
lazy from mfjax.models.sparse_potts import SparsePotts
lazy from mfjax.reliability import estimate_error
lazy from mfjax.response import covariance, cumulant
lazy from mfjax.sampling import sample
lazy from mfjax.solve.solvers import OnChip, Unrolled
lazy from mfjax.structure.lattices import grid_edges
lazy from mfjax.variables.categorical import Categorical
lazy from mfjax.variables.spins import Spins

lazy from . import geometry

__version__ = "0.2.0.dev0"

__all__ = [
    "AdaptiveTAP",
    "Alignment",
    "Bethe",
    "Categorical",
    "Clamped",
    "ConvergenceWarning",
    "DBM",
    "DenseCRF",
    "EdgeDeletion",
    "Exact",
    "FactorGraph",
    "Family",
    "Fit",
    "Gibbs",
    "HigherOrderIsing",
    "Interaction",
    "Inversion",
    "Ising",
    "LowRankIsing",
    "Matchings",
    "MeanField",
    "Method",
    "Mode",
    "Model",
    "Naive",
    "OnChip",
    "Phases",
    "Plefka",
    "Potts",
    "RBM",
    "Restarted",
    "Result",
    "SparseIsing",
    "SparsePotts",
    "Spins",
    "StandardErrors",
    "Sum",
    "System",
    "TAP",
    "Table",
    "TooLargeError",
    "TrainState",
    "Training",
    "TreeReweighted",
    "Unrolled",
    "contacts",
    "covariance",
    "cumulant",
    "estimate_error",
    "fit",
    "fit_family",
    "fixed_point_map",
    "free_energy",
    "geometry",
    "grid_edges",
    "impute",
    "infer",
    "invert",
    "load",
    "load_alignment",
    "load_evidence",
    "load_table",
    "log_likelihood",
    "mode",
    "mutation_effects",
    "plefka_terms",
    "pseudo_log_likelihood",
    "sample",
    "save",
    "train",
]
