"""Keras's image models through TensorFlow's converter. Their weights are random, as they are not on the hub."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from benchmarks.models import Call


def convert(path: Path, name: str) -> None:
    keras.utils.set_random_seed(0)
    pixels = keras.Input((224, 224, 3), 1, name="pixels")
    model = getattr(keras.applications, name)(weights=None, input_tensor=pixels, classifier_activation=None)
    samples = Call("float.tflite", 8).inputs()["pixels"]
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0
    model(samples, training=True)  # Each normalisation takes the samples' statistics, or the values would fade to 0.
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if path.stem.endswith("int8"):
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([sample] for sample in np.split(samples, len(samples)))
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    path.write_bytes(converter.convert())
