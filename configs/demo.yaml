# A small network on shapes that the package generates. It runs offline, in seconds.
# It shows that training works. Its error rates say nothing about any real data set.
dataset: generated
depth: 22
growth_rate: 8
n_epochs: 4
batch_size: 32
schedule: cosine
