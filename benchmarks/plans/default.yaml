# The default method on a strong detector (the COCO YOLO11n) and on a weak one (a YOLO11n trained on KITTI).
shared:
  all: &all {methods: [auto], adapt: {keep_candidates: true}}
  strong: &strong {<<: *all, weights: ../models/yolo11n-coco.pt, min_objects: 15, retention: coco_val}
  weak: &weak {<<: *all, weights: ../models/yolo11n-kitti.pt}
  fog: &fog {tgt: kitti, val: kitti_semantics, variant: fog}
methods:
  assisted: {assistant: facebook/detr-resnet-50, steps: 400}
  drone-classes: {classes: [person, bicycle, car]}
  bdd100k-classes: {classes: [person, bicycle, car, motorcycle, bus, truck, traffic light]}
  dawn-classes: {classes: [person, bicycle, car, motorcycle, bus, truck]}
  drawings-classes: {classes: [bicycle, car, boat, bird, horse, elephant, zebra, giraffe, umbrella, bottle, laptop, teddy bear]}
  cctv-classes: {classes: [person]}
studies:
  - {<<: *strong, name: coco-bdd100k, tgt: bdd100k, val: bdd100k, methods: [auto, bdd100k-classes]}
  - {<<: *strong, name: coco-dawn, tgt: dawn_fog, val: dawn_fog, methods: [auto, dawn-classes]}
  - {<<: *strong, name: coco-drawings, tgt: drawings, val: drawings, min_objects: 5, methods: [auto, drawings-classes]}
  - {<<: *strong, name: coco-drone, tgt: drone_ir, val: drone_ir, methods: [auto, drone-classes]}
  - {<<: *strong, name: coco-cctv, tgt: cctv, val: cctv, methods: [auto, cctv-classes]}
  - {<<: *strong, name: coco-itself, tgt: "coco_val:split=val", val: coco_val, min_objects: 1, retention: null}
  - {<<: *strong, name: coco-20-dawn, tgt: dawn_fog, val: dawn_fog, images: 20}
  - {<<: *strong, name: coco-empty-kitti, tgt: kitti, val: kitti_semantics, variant: sky, images: 200, retention: null}
  - {<<: [*weak, *fog], name: kitti-fog, images: 381}
  - {<<: *weak, name: kitti-bdd100k, tgt: bdd100k, val: bdd100k, methods: [auto, assisted]}
  - {<<: *weak, name: kitti-carla, tgt: carla, val: carla}
  - {<<: *weak, name: kitti-dawn, tgt: dawn_fog, val: dawn_fog}
  - <<: *all
    name: carla-kitti
    arch: yolo11n
    src: carla
    train: {classes: [vehicle], steps: 600}
    tgt: kitti
    val: kitti_semantics
    images: 200
  - {<<: *weak, name: kitti-clip, tgt: carla, variant: clip, val: carla, seeds: [0, 1, 2]}
  - {<<: [*weak, *fog], name: kitti-20-fog, images: 20}
  - {<<: *weak, name: kitti-20-carla, tgt: carla, val: carla, images: 20}
  - {<<: *weak, name: kitti-empty-carla, tgt: carla, val: carla, variant: empty}
  - {<<: *weak, name: kitti-empty-bdd100k, tgt: bdd100k, val: bdd100k, variant: sky}
  - {<<: *weak, name: kitti-empty-kitti, tgt: kitti, val: kitti_semantics, variant: sky, images: 200}
