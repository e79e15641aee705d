# DenseNet, L=100, k=12, from the paper's table: 7.0M parameters. The defaults are its recipe.
# For the runs without augmentation, add: --no-augment --drop_rate 0.2
depth: 100
growth_rate: 12
bottleneck: false
drop_after: conv
fit: crop
augmentation: standard
