"""Gibbs sampling for factorization machines, and alternating least squares (ALS).

ALS is the same sweep with each draw replaced by its conditional mode. `als.py` and
`solvers/mcmc.py` hold their plans, and share the rest:

    chain.py           the steps of one Markov chain
    design.py          the rows as one-hot columns and a matrix of real-valued features
    sampler.py         all effects of a model, and the sweep that draws each given the others
    likelihoods.py     data augmentation, which gives each row a residual e and a precision ω
    random_effects.py  a weight for each key of a one-hot column, or of a cross of columns
    covariates.py      the prior covariates of those keys: trends, side features and an SVD
    regression.py      the weights of real-valued features and of covariates
    splines.py         the weights of splines' knots, with a smoothing prior
    factors.py         the factors and their hyperpriors, with factor_kernels.py
    random_numbers.py  counter-based random numbers for the kernels
    posterior.py       the posterior mean and variance as an ordinary `Model`
    extrapolation.py   the weights of values that no training row had
    checkpoint.py      saving a chain, for a killed fit to resume
    warm_start.py      the state that `partial_fit` goes on from

Terms used throughout:

    effect       an additive part of the score, whose draw also updates the residuals
    group        features that share a prior, as in libFM: those of one column encoder, say
    key          a level of a one-hot column or of a cross (see `solvers.crosses.keys`)
    information  a Gaussian's precision times its mean
    evidence     what rows say about a weight, given all others: a precision and an information
    kept sweeps  the sweeps that posterior means average over
    previous     from before this call of `partial_fit`
"""
