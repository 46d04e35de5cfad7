# CLEAN and PAERL. The ceiling studies use ground-truth masks and boxes, with 30% class noise.
# The sam studies self-train with Grounded SAM's masks, a fixed threshold and no AdaBN.
needs: kitti, kitti_semantics, drawings and the COCO YOLO11n
cost: About 70 minutes on one CPU core.
shared:
  all: &all {seeds: [0, 1, 2], min_objects: 15, probe_images: 12, probes: activation}
  yolo: &yolo {weights: ../models/yolo11n-coco.pt}
  rcnn: &rcnn {arch: frcnn-r18, src: kitti, train: {classes: [car, pedestrian, cyclist], steps: 900}}
  ceiling: &ceiling
    <<: *all
    val: kitti_semantics
    variant: fog
    halves: true
    baseline: noisy
    by_class: true
    methods: [true-labels, noisy, noisy+clean, noisy+paerl]
  sam: &sam {<<: *all, baseline: self-training, methods: [adabn, self-training, clean, paerl, both]}
  short: &short {steps: 100, batch: 4, crop: 192}
methods:
  true-labels: {method: noisy-truth, method_options: {noise: 0}}
  noisy: {method: noisy-truth}
  noisy+clean: {method: noisy-truth, clean: true, prior: true-masks}
  noisy+paerl: {method: noisy-truth, paerl: true}
  noisy+paerl-x8: {method: noisy-truth, paerl: true, loss_weights: {w_fg: 16, gamma: 0.08}}
  self-training: &self {method: simple-sfod, bn: freeze, ema: 0.125, rounds: 2}
  clean: {<<: *self, clean: true, prior: grounded-sam}
  paerl: {<<: *self, paerl: true}
  both: {<<: *self, clean: true, prior: grounded-sam, paerl: true}
  adabn: {method: adabn, steps: null, crop: null, lr: null, threshold: null}
studies:
  - <<: [*yolo, *ceiling]
    name: ceiling-yolo
    adapt: {<<: *short, lr: 0.0001, classes: [person, bicycle, car, bus, truck]}
  - {<<: [*rcnn, *ceiling], name: ceiling-rcnn, adapt: *short}
  - <<: [*yolo, *all]
    name: ceiling-drawings
    tgt: drawings
    min_objects: 5
    probe_images: 0
    baseline: noisy
    methods: [true-labels, noisy, noisy+paerl, noisy+paerl-x8]
    settings: {imgsz: 256}
    adapt:
      <<: *short
      steps: 150
      lr: 0.0001
      classes: [bicycle, car, boat, bird, horse, elephant, zebra, giraffe, umbrella, bottle, laptop, teddy bear]
  - <<: [*yolo, *sam]
    name: sam-yolo
    tgt: drawings
    images: 48
    min_objects: 5
    settings: {imgsz: 384}
    adapt: {<<: *short, lr: 0.00003}
  - {<<: [*rcnn, *sam], name: sam-rcnn, tgt: kitti, val: kitti_semantics, variant: fog, images: 40, val_images: 100,
     adapt: {<<: *short, threshold: 0.6}}
