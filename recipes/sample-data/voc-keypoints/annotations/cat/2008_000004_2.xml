<annotation>
  <image>2008_000004</image>
  <visible_bounds xmin="64.16" ymin="0.75" width="61.17" height="58.32"/>
  <keypoints>
    <keypoint name="corner_2" visible="1" x="99.78" y="22.87"/>
    <keypoint name="corner_9" visible="1" x="83.16" y="22.83"/>
    <keypoint name="corner_8" visible="1" x="75.98" y="31.02"/>
    <keypoint name="corner_6" visible="1" x="96.4" y="46.22"/>
    <keypoint name="corner_7" visible="1" x="82.91" y="43.33"/>
    <keypoint name="corner_5" visible="1" x="106.84" y="38.84"/>
    <keypoint name="corner_0" visible="1" x="86.61" y="11.34"/>
  </keypoints>
</annotation>
