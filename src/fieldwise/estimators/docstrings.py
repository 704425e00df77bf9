"""The parts of the estimators' docstrings that several have, so that `help` shows each whole."""

MODEL = """\
model : {"auto", "linear", "poly2", "fm", "ffm", "fwfm"}
        The formula. "auto" sums the terms that lower the validation loss.
    solver : {"auto", "mcmc", "als", "adagrad", "ftrl", "sgd"}
        "auto" is "mcmc" unless the data is too large, or a setting needs a gradient solver.
    n_factors : int
        k, the length of a factor vector.
    max_iter : int
        The most epochs or ALS sweeps; the number of MCMC sweeps.
    learning_rate : float
        A gradient solver's learning rate at the start of an epoch.
    l1 : float
        FTRL's L1 penalty on the summed loss: a weight stays exactly zero while the sum of its
        gradients is smaller.
    l2 : float
        Adds `l2 * |weights|² / 2` to the summed loss.
    fit_linear : bool
        Whether features have linear weights. There is always an intercept.
    early_stopping : bool
        Whether a gradient solver keeps the best epoch, and searches a `learning_rate` and `l2` left
        at None.
    time : str or False
        The column that tells when each row happened. The latest rows are held out to validate on,
        and later times get its latest level. By default it is found; False says that there is none.
    user_history : tuple or dict
        The columns (user, item) or (user, item, time), from which to add the items that a user has
        rated, the last of them, and the time as a real value. A dict with those keys also takes
        `"past_only": True`."""

NETWORK = """\
fm : FMClassifier or FMRegressor
        A fitted model to take the embeddings and the encoding from, or an unfitted one to train
        for that. By default it is an FM trained by AdaGrad. `clone` keeps a model fitted only in a
        `sklearn.frozen.FrozenEstimator`.
    n_factors : int
        k, the length of a factor vector.
    hidden_layers : tuple of int
        The sizes of the multilayer perceptron's hidden layers, each with a ReLU.
    freeze_embeddings : bool
        Whether the embeddings stay exactly as the FM gave them.
    pretrain : bool
        False starts from random embeddings, and not from an FM's.
    dropout : float
        The dropout rate of hidden units and of input features; rare ids are dropped more often.
        By default it is up to 0.3, and higher for noisier targets.
    learning_rate : float
        Adam's at the start of an epoch, by default 0.002. It decays to a fifth within each epoch,
        and the embeddings' learning rate follows it.
    batch_size : int
        By default twice the square root of the number of rows, from 16 to 4,096.
    max_iter : int
        The most epochs: by default 100, or without early stopping 2 to 30.
    early_stopping : bool
        Whether to keep the epoch that is best on rows that the FM did not train on.
    device : str
        Where PyTorch trains and predicts, such as "cuda". On "cpu", predicting needs no PyTorch."""

CLASSIFIER = """\
class_weight : dict or "balanced"
        A weight for the rows of each label.
    eval_metric : {"loss", "auc"}
        The metric for early stopping."""

REGRESSOR = """\
loss : {"squared", "poisson"}
        "poisson" is for counts, and predicts exp(raw score).
    eval_metric : {"loss"}
        The metric for early stopping."""

ROWS = """\
validation_fraction : float
        The share of rows to hold out when `fit` gets no `eval_set`.
    fields : array
        For a matrix, the field of each column.
    categorical : list of str
        Columns to read as ids.
    numeric : list of str
        Columns to read as quantities, and not as ids.
    continuous : list of str
        Columns to read as one real value.
    lists : list of str
        Columns to read as lists of ids. Text is split at `|`, `,` and `;`.
    min_frequency : int
        Ids in fewer rows share their column's "(rare)" feature.
    hash_size : int
        Hash each column's ids into this many features instead of keeping a vocabulary.
    embed_linear : bool
        Whether `transform` and `embeddings` put the linear term in front of the factors.
    n_jobs : int
        Threads. Setting it lets gradient solvers run Hogwild, so a fit no longer repeats exactly.
    random_state : int
        A seed, so that a fit repeats.
    verbose : bool
        Show progress on standard error."""


def format_section(*parts: str) -> str:
    """For a class's docstring, whose lines are indented by four spaces."""
    opening = "A parameter left at None is chosen from the data, or its feature is off.\n"
    return "\n    ".join([opening, "Parameters", "----------", *parts])
