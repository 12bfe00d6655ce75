<annotation>
  <image>2008_000005</image>
  <visible_bounds xmin="64.55" ymin="3.93" width="59.11" height="58.26"/>
  <keypoints>
    <keypoint name="corner_2" visible="1" x="96.23" y="24.61"/>
    <keypoint name="corner_8" visible="1" x="82.29" y="41.46"/>
    <keypoint name="corner_3" visible="1" x="102.02" y="14.77"/>
    <keypoint name="corner_9" visible="1" x="83.13" y="33.7"/>
    <keypoint name="corner_6" visible="1" x="103.43" y="46.28"/>
    <keypoint name="corner_5" visible="1" x="111.68" y="35.2"/>
    <keypoint name="corner_4" visible="1" x="104.55" y="27.8"/>
    <keypoint name="corner_0" visible="1" x="78.29" y="20.9"/>
  </keypoints>
</annotation>
