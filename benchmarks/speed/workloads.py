"""The models and data that every runner trains. Keras 2 and Keras 3 share the builders."""

from dataclasses import dataclass

import numpy as np

BATCH, CLASSES, CLIP_NORM, EPSILON = 32, 10, 5.0, 1e-8
TABLE_ROWS, TABLE_WIDTH = 250_000, 64
VOCABULARY, TOKENS, WIDTH, HEADS, BLOCKS = 1000, 32, 128, 4, 2
_BATCHES = 128


@dataclass(frozen=True)
class Workload:
    name: str
    shape: tuple[int, ...]
    steps: tuple[int, int]  # On one worker, and on several.
    learning_rate: float = 1e-3
    widths: tuple[int, ...] = ()
    activation: str = "relu"
    vocabulary: int = 0

    def batches(self) -> tuple[np.ndarray, np.ndarray]:
        """Features and labels, already in batches, so that no input pipeline is measured."""
        random = np.random.default_rng(0)
        labels = random.integers(CLASSES, size=(_BATCHES, BATCH))
        shape = (*labels.shape, *self.shape)
        if self.vocabulary:
            ids = random.integers(self.vocabulary, size=shape)
            return np.where(random.random(shape) < 0.25, labels[..., None], ids), labels
        centres = random.standard_normal((CLASSES, *self.shape), np.float32)
        return 0.3 * centres[labels] + random.standard_normal(shape, np.float32), labels

    def dataset(self, tf, rank=0, workers=1):
        shares = tuple(part[rank::workers] for part in self.batches())
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        return tf.data.Dataset.from_tensor_slices(shares).repeat().with_options(options).prefetch(2)

    def logits(self, layers, x):
        if self.name == "cnn":
            for filters in (32, 64):
                x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, activation="relu")(x))
            x = layers.Flatten()(x)
        elif self.name == "embedding":
            x = layers.GlobalAveragePooling1D()(layers.Embedding(TABLE_ROWS, TABLE_WIDTH)(x))
        elif self.name == "transformer":
            x = layers.Embedding(VOCABULARY, WIDTH)(x) + positions()
            for _ in range(BLOCKS):
                attended = layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(x, x)
                x = layers.LayerNormalization(epsilon=1e-5)(x + attended)
                expanded = layers.Dense(4 * WIDTH, activation="relu")(x)
                x = layers.LayerNormalization(epsilon=1e-5)(x + layers.Dense(WIDTH)(expanded))
            x = layers.GlobalAveragePooling1D()(x)
        for width in self.widths:
            x = layers.Dense(width, activation=self.activation)(x)
        return layers.Dense(CLASSES)(x)

    def keras_model(self, keras):
        inputs = keras.Input(self.shape, dtype="int64" if self.vocabulary else "float32")
        return keras.Model(inputs, self.logits(keras.layers, inputs))


def legacy_adam(tf, keras, workload):
    """Keras 2's Adam with the fused kernel, which it runs only for dense gradients."""

    def clip(pairs):  # This comes after the exchange, so an embedding's gradient travels sparse.
        gradients, variables = zip(*pairs, strict=True)
        dense = [tf.convert_to_tensor(gradient) for gradient in gradients]
        return list(zip(tf.clip_by_global_norm(dense, CLIP_NORM)[0], variables, strict=True))

    adam = keras.optimizers.legacy.Adam
    return adam(workload.learning_rate, epsilon=EPSILON, gradient_transformers=[clip])


def positions() -> np.ndarray:
    angles = np.arange(TOKENS)[:, None] / 100 ** np.linspace(0, 1, WIDTH)
    return (0.02 * np.sin(angles)).astype(np.float32)


STANDARD = (
    Workload("mlp", (784,), (6000, 1200), widths=(64,)),
    Workload("deep", (128,), (600, 200), 1e-4, (128,) * 48, "tanh"),
    Workload("wide", (1024,), (100, 40), 1e-4, (2048,) * 3),
    Workload("cnn", (28, 28, 1), (500, 200)),
    Workload("embedding", (20,), (80, 40), 1e-2, (64,), vocabulary=TABLE_ROWS),
    Workload("transformer", (TOKENS,), (160, 80), vocabulary=VOCABULARY),
)
# Only for the time to the first step: it is too deep to learn.
DEEPER = Workload("deeper", (128,), (20, 20), 1e-5, (128,) * 480, "tanh")
WORKLOADS = {workload.name: workload for workload in (*STANDARD, DEEPER)}
