"""Tells whether two sets of images come from the same distribution, joint parameters included.

Each image becomes a row of features. Every statistic is a z-score: it counts the standard
deviations by which the two sets differ more than a random split of the same rows would.
"""

import numpy as np
import torch

# Equal distributions exceed this in roughly one comparison of 10,000, so any seed will do.
Z_LIMIT = 6
NOISE = 0.5  # In uint8 values. It is added to the features, to break ties.
NEIGHBOURS = 4
CHUNK = 100  # Rows at a time. Arrays that fit the processor's cache are much quicker.


def extract_features(images):
    """Return the features of uint8-scaled NHWC images by name, each of shape (N, columns)."""
    images = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous().float()
    height, width = images.shape[2:]
    rows, columns = ([side * n // 6 for n in (2, 3, 4)] for side in (height, width))
    # On the coordinates image, this finds padding and erased boxes.
    is_filled = (images[:, 2] - 255).abs_().gt_(20)
    features = {
        "inner pixels": images[:, :, rows][:, :, :, columns],
        "corner pixels": images[:, :, :: height - 1, :: width - 1],
        "block means": torch.nn.functional.avg_pool2d(images, (height // 3, width // 3)),
        "means": (means := images.mean((2, 3), keepdim=True)),
        "spreads": (images - means).abs_().mean((2, 3)),
        "filled share": is_filled.mean((1, 2)) * 255,
    }
    for axis, name in ((2, "rows"), (3, "columns")):
        features[f"roughness of {name}"] = images.diff(dim=axis).abs_().mean((1, 2, 3)) * 4
        shares = is_filled.mean(4 - axis)
        extents = [(shares > 0).sum(1), (shares < 1).sum(1), shares.argmax(1)]
        features[f"filled {name}"] = torch.stack(extents, 1) * 4
    return {
        name: values.reshape(len(images), -1).double().numpy() for name, values in features.items()
    }


def score_columns(table, is_ours):
    """The largest gap between two cumulative distributions, over all columns of the table.

    Unlike in a Kolmogorov-Smirnov test, each gap is divided by its standard deviation. A range
    that is slightly too wide shows only in the tails, where gaps are small.
    """
    total, share = len(is_ours), is_ours.mean()
    below = np.arange(1, total)
    ours_below = is_ours[np.argsort(np.ascontiguousarray(table.T))].cumsum(axis=1)[:, :-1]
    variance = share * (1 - share) * below * (total - below) / (total - 1)
    return (abs(ours_below - share * below) / np.sqrt(variance)).max()


def score_discriminant(table, is_ours):
    """Fit a Gaussian to half of each set, and compare the other halves' likelihood ratios.

    This finds a change in the mean or the variance of any linear combination of features.
    """
    fitted, held_out = table[::2], table[1::2]

    def measure_distance(rows):
        offsets = held_out - rows.mean(axis=0)
        precision = np.linalg.inv(np.cov(rows.T) + 0.1 * np.eye(rows.shape[1]))
        return (offsets @ precision * offsets).sum(axis=1)

    ours, theirs = fitted[is_ours[::2]], fitted[~is_ours[::2]]
    linear = held_out @ (ours.mean(axis=0) - theirs.mean(axis=0))
    quadratic = measure_distance(ours) - measure_distance(theirs)
    return score_columns(np.column_stack([linear, quadratic]), is_ours[1::2])


def score_neighbours(table, is_ours, generator):
    """How often a row's nearest neighbours are of its own set. This finds any dependence."""
    points = torch.from_numpy(table).float()
    norms = points.square().sum(1)

    def find_nearest(start):
        distances = torch.addmm(norms, points[start : start + CHUNK], points.T, alpha=-2)
        distances.diagonal(start).fill_(np.inf)  # A row is not its own neighbour.
        return distances.topk(NEIGHBOURS, largest=False).indices.numpy()

    nearest = np.concatenate([find_nearest(start) for start in range(0, len(points), CHUNK)])

    def count_alike(labels):
        return np.count_nonzero(labels[nearest] == labels[:, None])

    by_chance = [count_alike(generator.permutation(is_ours)) for _ in range(100)]
    return (count_alike(is_ours) - np.mean(by_chance)) / np.std(by_chance)


def compare(ours, theirs, noise=NOISE):
    """Return the z-score of each statistic by name, for two NHWC arrays of images."""
    generator = np.random.default_rng(0)
    is_ours = np.arange(len(ours) + len(theirs)) < len(ours)
    chunks = [
        extract_features(images[start : start + CHUNK])
        for images in (ours, theirs)
        for start in range(0, len(images), CHUNK)
    ]
    features = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
    features = {name: generator.normal(table, noise) for name, table in features.items()}
    scores = {name: score_columns(table, is_ours) for name, table in features.items()}

    table = np.hstack(list(features.values()))
    variances, axes = np.linalg.eigh(np.cov(table.T))
    # Whitening gives a subtle parameter the weight of an obvious one. The noise stays small.
    components = (table - table.mean(axis=0)) @ axes / np.sqrt(variances + (4 * noise) ** 2)
    return scores | {
        "principal components": score_columns(components, is_ours),
        "discriminant": score_discriminant(components, is_ours),
        "nearest neighbours": score_neighbours(components, is_ours, generator),
    }


def find_differences(ours, theirs, noise=NOISE):
    """Return the statistics that tell the two sets apart, with their z-scores."""
    scores = compare(ours, theirs, noise)
    return {name: float(z) for name, z in scores.items() if not z < Z_LIMIT}
