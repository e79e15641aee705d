# DenseNet-BC, L=100, k=12, from the paper's table: 0.8M parameters. The defaults are its recipe.
# For the runs without augmentation, add: --no-augment --drop_rate 0.2
depth: 100
growth_rate: 12
bottleneck: true
drop_after: conv
fit: crop
augmentation: standard
