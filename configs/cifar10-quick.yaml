# DenseNet-BC-40 for five epochs on all 50,000 training images: minutes on a CPU.
dataset: cifar10
depth: 40
growth_rate: 12
n_epochs: 5
valid_size: 0
lr: 0.1
schedule: cosine
