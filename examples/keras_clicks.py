"""Train the Keras layer with a sigmoid output on the sample of clicks.

KERAS_BACKEND=torch python examples/keras_clicks.py     # or jax, or tensorflow
"""

from pathlib import Path

import keras
from pyarrow.csv import read_csv

from fieldwise import FMClassifier
from fieldwise.keras import FactorizationMachine, ids_and_values

keras.utils.set_random_seed(0)
clicks = read_csv(Path(__file__).with_name("clicks.csv"))
train, test = clicks[:3000], clicks[3000:]

# Any fitted model turns raw columns into ids. To start from its weights too, fit it with
# model="fm" and use FactorizationMachine.from_model(encoder, activation="sigmoid").
encoder = FMClassifier("linear", solver="adagrad", random_state=0).fit(train, "click")
layer = FactorizationMachine(8, n_features=len(encoder.encoded_names_), activation="sigmoid")

ids, values = keras.Input((None,), dtype="int32"), keras.Input((None,))
model = keras.Model([ids, values], layer([ids, values]))
model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=[keras.metrics.AUC()])
model.fit(
    ids_and_values(encoder, train),
    train["click"].to_numpy(),
    batch_size=128,
    epochs=30,
    validation_split=0.15,
    callbacks=[keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)],
    verbose=0,
)
loss, auc = model.evaluate(ids_and_values(encoder, test), test["click"].to_numpy(), verbose=0)
print(f"test log loss {loss:.3f}, AUC {auc:.3f}")
