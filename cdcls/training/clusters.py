"""Pseudo-domains: k-means on the rows of the trained baseline's classifier."""

import numpy as np


def cluster_classes(classifier: np.ndarray, count: int) -> list[int]:
    """Each class's cluster. Clusters are numbered as they first appear, so equal groupings are equal lists."""
    from sklearn.cluster import KMeans  # here, because it would add two seconds to the start of every worker

    clusters = KMeans(count, n_init=10, random_state=0).fit_predict(classifier.astype(np.float64)).tolist()
    order = list(dict.fromkeys(clusters))
    return [order.index(cluster) for cluster in clusters]
