"""The frozen-feature heads as plain loops over one episode, in float64: support [S,D], labels [S], query [Q,D]."""

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.special import softmax


def unit(points):
    return points / np.linalg.norm(points, axis=-1, keepdims=True)


def means(support, labels):
    return np.stack([support[labels == label].mean(0) for label in range(labels.max() + 1)])


def mahalanobis(support, labels, query):
    columns = []
    for label, mean in enumerate(means(support, labels)):
        own = support[labels == label]
        share = len(own) / (len(own) + 1)
        covariance = share * (np.cov(own.T) if len(own) > 1 else 0) + (1 - share) * np.cov(support.T)
        precision = np.linalg.inv(covariance + np.eye(len(mean)))
        columns.append([-(point - mean) @ precision @ (point - mean) for point in query])
    return np.transpose(columns)


def rectified(support, labels, query, mean):
    support, query = unit(support - mean), unit(query - mean)
    query = query + support.mean(0) - query.mean(0)
    prototypes, points = means(support, labels), np.vstack([support, query])
    cosines = unit(points) @ unit(prototypes).T
    weights, nearest = softmax(10 * cosines, axis=1), cosines.argmax(1)
    for label in set(nearest):
        prototypes[label] = (weights[:, label, None] * points)[nearest == label].mean(0)
    return prototypes, query


def bd_cspn(support, labels, query, mean):
    prototypes, query = rectified(support, labels, query, mean)
    return -cdist(query, prototypes, "sqeuclidean")


def laplacianshot(support, labels, query, mean):
    prototypes, query = rectified(support, labels, query, mean)
    unary, graph = cdist(query, prototypes, "sqeuclidean"), np.zeros((len(query), len(query)))
    for place, distances in enumerate(cdist(query, query)):
        graph[place, distances.argsort()[1:3]] = 1
    shares, before = softmax(-unary, axis=1), np.inf
    for number in range(20):
        shares = softmax(-unary + graph @ shares, axis=1)
        energy = (shares * (np.log(shares) + unary - graph @ shares)).sum()
        if number > 1 and abs(energy - before) <= 1e-6 * abs(before):
            break
        before = energy
    return np.log(shares)


def tim(support, labels, query, weights, steps, rate, alpha=None):
    prototypes = torch.tensor(means(unit(support), labels), requires_grad=True)
    support, query, labels = torch.tensor(unit(support)), torch.tensor(unit(query)), torch.tensor(labels)

    def logits(points):
        return -7.5 * (points[:, None] - prototypes).square().sum(-1)

    def entropy(shares):
        return (1 - shares.pow(alpha).sum(-1)) / (alpha - 1) if alpha else -(shares * shares.log()).sum(-1)

    optimiser = torch.optim.Adam([prototypes], rate)
    for _ in range(steps):
        shares, fit = logits(query).softmax(-1), torch.nn.functional.cross_entropy(logits(support), labels)
        optimiser.zero_grad()
        (weights[0] * fit - weights[1] * entropy(shares.mean(0)) + weights[2] * entropy(shares).mean()).backward()
        optimiser.step()
    return logits(query).detach().numpy()


def pt_map(support, labels, query):
    support, query = (unit(np.sqrt(part + 1e-6)) for part in (support, query))
    support, query = (unit(part - part.mean(0)) for part in (support, query))
    prototypes, members = means(support, labels), np.eye(labels.max() + 1)[labels]
    for _ in range(21):
        plan, before = np.exp(-10 * cdist(query, prototypes, "sqeuclidean")), 0
        for _ in range(1000):
            if np.abs(plan.sum(1) - before).max() <= 1e-6:
                break
            before = plan.sum(1)
            plan /= before[:, None]
            plan *= len(query) / len(prototypes) / plan.sum(0)
        weights = np.vstack([members, plan])
        prototypes += 0.2 * (weights.T @ np.vstack([support, query]) / weights.sum(0)[:, None] - prototypes)
    return np.log(plan)
