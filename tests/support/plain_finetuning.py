"""P>M>F's test-time recipe as a plain loop. It draws its random numbers in the order that fsbench does."""

import torch
from torch.nn.functional import cosine_similarity, cross_entropy, pad


def augmented(images):
    images = images.flip(3) if torch.rand(()) < 0.5 else images
    brightness, saturation, contrast = torch.rand(3, len(images), 1, 1, 1)
    images = images + brightness - 0.5
    images = (images - images.mean(1, keepdim=True)) * 2 * saturation + images.mean(1, keepdim=True)
    images = (images - images.mean((1, 2, 3), keepdim=True)) * (contrast + 0.5) + images.mean((1, 2, 3), keepdim=True)
    side, most = images.shape[-1], round(images.shape[-1] / 8)
    corners = torch.randint(2 * most + 1, (len(images), 2))
    padded = pad(images, [most] * 4)
    return torch.stack([one[:, y : y + side, x : x + side] for one, (y, x) in zip(padded, corners, strict=True)])


def tuned_logits(network, support, labels, query, mean, std, steps, rate, views=0):
    """It tunes the weights of `network` that need gradients."""
    support, query = (
        (part - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None] for part in (support, query)
    )

    def logits(images):
        features = network(support)
        means = torch.stack([features[labels == label].mean(0) for label in labels.unique()])
        return 10 * cosine_similarity(network(images)[:, None], means, dim=-1)

    optimiser = torch.optim.Adam([weight for weight in network.parameters() if weight.requires_grad], rate)
    fixed = [augmented(support) for _ in range(views)]
    for step in range(steps):
        images = support
        if torch.rand(()) < 0.9:
            images = fixed[step % views] if views else augmented(support)
        optimiser.zero_grad()
        cross_entropy(logits(images), labels).backward()
        optimiser.step()
    with torch.no_grad():
        return logits(query)
