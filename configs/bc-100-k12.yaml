# DenseNet-BC, L=100, k=12, from the paper: 0.8M parameters. The defaults follow the paper.
# For the runs without augmentation, add: --no-augment --drop_rate 0.2
depth: 100
growth_rate: 12
bottleneck: true
drop_after: conv
fit: crop
augmentation: standard
