<annotation>
  <image>2008_000003</image>
  <visible_bounds xmin="1.07" ymin="0.39" width="59.52" height="58.19"/>
  <keypoints>
    <keypoint name="corner_5" visible="1" x="44.27" y="33.13"/>
    <keypoint name="corner_0" visible="1" x="14.21" y="24.85"/>
    <keypoint name="corner_6" visible="1" x="43.77" y="43.23"/>
    <keypoint name="corner_8" visible="1" x="29.14" y="47.65"/>
    <keypoint name="corner_3" visible="1" x="34.11" y="27.13"/>
    <keypoint name="corner_1" visible="1" x="25.99" y="22.7"/>
  </keypoints>
</annotation>
