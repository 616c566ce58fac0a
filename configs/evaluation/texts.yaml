# What a reference scores. Written for Patchbay by a language model. Each text is cut to 160 tokens.
texts:
  - |
    The lighthouse at the end of the northern pier has not had a keeper since 1974, but someone still oils the hinges of its door. The harbour master says that it is not him. The fishermen, who pass it twice a day, say that they have never seen anyone climb the steps. Last winter a storm tore the railing from the gallery, and by the time the council had voted the money for a new one, the old railing was back in its place, straightened and painted green. Nobody has sent a bill. The council has now agreed, by five votes to two, to stop asking questions, and to leave a tin of paint beside the door each spring.
  - |
    Bread rises because yeast turns sugar into carbon dioxide, and because gluten traps the gas. Flour contains two proteins that link up when they are wet, and kneading stretches these links into sheets. A warm kitchen speeds the yeast up, but a slow night in the refrigerator gives more flavour, since bacteria have time to make acids. Salt tightens the dough and holds the yeast back. In the oven the bubbles expand one last time, the yeast dies at about sixty degrees, and the starch sets. The crust browns only after its water has gone, which is why bakers add steam at the start and let it out near the end.
  - |
    "You said the train left at nine," Mara said.
    "It did leave at nine. I never said that we would be on it."
    She put the suitcase down and looked along the empty platform. A pigeon was inspecting the timetable.
    "When is the next one?"
    "That depends on what you mean by next. There is one at noon, but it goes the other way."
    "And the one that goes our way?"
    "Thursday."
    "Then you are buying breakfast," she said, "and lunch, and whatever they call dinner in this town, and you are going to telephone my sister and explain why she is getting married without us."
  - |
    7. Termination. Either party may end this agreement by giving thirty days' written notice to the other. If the Tenant fails to pay the rent within fourteen days of the date on which it falls due, the Landlord may end the agreement at once. On termination the Tenant shall return all keys, remove all belongings, and leave the workshop in the condition in which it was found, fair wear and tear excepted.
    8. Deposit. The Landlord shall repay the deposit within ten working days, less the reasonable cost of any repair, and shall give the Tenant a written account of each deduction.
  - |
    def merge_intervals(intervals):
        """Join the intervals that overlap or touch."""
        merged = []
        for start, end in sorted(intervals):
            if merged and start <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        return merged


    def free_slots(meetings, opens=9, closes=17):
        cursor = opens
        for start, end in merge_intervals(meetings):
            if start > cursor:
                yield cursor, min(start, closes)
            cursor = max(cursor, end)
        if cursor < closes:
            yield cursor, closes
  - |
    struct ring { unsigned char *data; size_t head, tail, size; };

    /* Returns the number of bytes that fitted. */
    size_t ring_write(struct ring *r, const unsigned char *src, size_t n)
    {
        size_t written = 0;
        while (written < n) {
            size_t next = (r->head + 1) % r->size;
            if (next == r->tail)
                break;
            r->data[r->head] = src[written++];
            r->head = next;
        }
        return written;
    }
  - |
    -- Readers who have kept a book for more than a month
    SELECT r.name, COUNT(*) AS overdue, MIN(l.borrowed_on) AS oldest
    FROM readers AS r
    JOIN loans AS l ON l.reader_id = r.id
    WHERE l.returned_on IS NULL
      AND l.borrowed_on < CURRENT_DATE - INTERVAL '31 days'
    GROUP BY r.name
    HAVING COUNT(*) >= 2
    ORDER BY overdue DESC, oldest
    LIMIT 20;

    CREATE INDEX loans_open ON loans (reader_id) WHERE returned_on IS NULL;
  - |
    {"station": "Kestrel Ridge", "elevation_m": 1284, "readings": [
      {"time": "06:00", "temperature": -3.5, "wind": "NW", "sky": "clear"},
      {"time": "12:00", "temperature": 4.0, "wind": "W", "sky": "cloudy"},
      {"time": "18:00", "temperature": 1.5, "wind": "SW", "sky": "snow"}],
     "warning": "The road above the second bridge is closed until the plough has passed.", "staffed": false}
  - |
    Question: A ferry carries 48 cars on each trip and makes 7 trips a day. On Monday it was three quarters full on every trip. Each car pays 12 euros. How much did the ferry take?
    Answer: Three quarters of 48 is 36 cars. In 7 trips that is 36 * 7 = 252 cars. At 12 euros each, the ferry took 252 * 12 = 3024 euros. Had it been full, it would have taken 48 * 7 * 12 = 4032 euros, so the empty places cost it 1008 euros.
  - |
    Claim: the sum of the first n odd numbers is n^2.
    Proof. For n = 1 the sum is 1, which is 1^2. Suppose that 1 + 3 + ... + (2k - 1) = k^2 for some k. Adding the next odd number gives k^2 + (2k + 1) = (k + 1)^2, so the claim holds for k + 1, and by induction for every n.
    There is also a picture: to enlarge a square of side k, lay k tiles along the top, k along the right, and one in the corner.
  - |
    Le marché du samedi commence avant le lever du soleil. Les maraîchers installent leurs tables sous les platanes, pendant que le boulanger sort sa deuxième fournée. Ma grand-mère arrivait toujours à midi, quand les prix baissaient, et repartait avec un panier de tomates trop mûres dont elle faisait une sauce pour tout l'hiver. Elle prétendait que le secret était une feuille de laurier, mais nous savions tous qu'elle y ajoutait du sucre dès que nous avions le dos tourné.
  - |
    Die alte Brücke über den Fluss wird seit drei Jahren repariert. Zuerst fehlte das Geld, dann der Stahl, und schließlich entdeckte man unter dem mittleren Bogen eine Kolonie seltener Fledermäuse. Seitdem dürfen die Arbeiter nur im Sommer bohren. Die Bewohner des anderen Ufers haben inzwischen eine kleine Fähre gekauft, und viele von ihnen hoffen heimlich, dass die Brücke niemals fertig wird, weil man auf dem Wasser so gut miteinander ins Gespräch kommt.
  - |
    Para plantar un limonero hace falta un lugar soleado y protegido del viento. El hoyo debe ser dos veces más ancho que la maceta, pero no más profundo, porque las raíces se pudren si el agua queda estancada. Durante el primer verano conviene regar una vez por semana y quitar las flores, aunque dé pena, para que el árbol gaste su fuerza en crecer. Los primeros limones llegan al tercer año, y a partir del sexto habrá que regalarlos a los vecinos.
  - |
    山里的小学只有十二个学生和一位老师。每天早上，老师先生好炉子，再到桥边去接最小的两个孩子。上午学语文和数学，下午如果天气好，大家就到菜地里去量南瓜，把结果画在墙上的表格里。去年秋天，最大的南瓜长到了二十三公斤，孩子们舍不得吃，一直把它放在教室的窗台下面，直到第一场雪落下来。
  - |
    駅前の小さな時計屋は、毎朝八時ちょうどに店を開けます。店の中には百個以上の時計がありますが、同じ時刻を指しているものは一つもありません。理由を尋ねると、主人は笑って、全部が同時に鳴るとうるさくて仕事にならないからだと答えました。正しい時間が知りたいときは、窓から駅の時計を見るそうです。
  - |
    Зимой озеро замерзает так крепко, что по нему прокладывают дорогу. Вдоль неё ставят ёлки, чтобы водители не заблудились в метель. Каждое утро дорожный мастер сверлит лёд и записывает его толщину в тетрадь. Когда в апреле у берега появляется тёмная вода, дорогу закрывают, и до соседней деревни снова приходится ехать три часа вокруг.

# The long text is a harbour's log, drawn from these. It keeps quoting entries from far back.
log:
  ships: [Marigold, Petrel, Old Anna, Halcyon, Grey Seal, Tern, Fair Return, Juniper, North Star, Otter, Bramble]
  ports: [Bergen, Lisbon, Cork, Gdansk, Bilbao, Tallinn, Leith, Nantes, Aarhus, Genoa, Riga, Ostend]
  cargoes: [tea, salt, timber, wool, oranges, nails, rope, barley, glass, copper, paper, cheese, slate]
  remarks:
    - The wind was light and the sky clear.
    - Fog held her at the buoy until noon.
    - Her captain complained about the fees again.
    - One crate fell into the water and was fished out.
    - She needed a tug to clear the sandbank.
    - The cook stayed ashore, and nobody knows why.
    - It rained throughout the loading.

tools: &tools
  - type: function
    function:
      name: get_weather
      description: Tell the weather in a city.
      parameters:
        type: object
        properties:
          city: {type: string, enum: [Oslo, Lima, Cairo], description: The city.}
        required: [city]
        additionalProperties: false

conversations:
  one question:
    messages:
      - {role: user, content: "How far is the moon?"}
  a system message:
    messages:
      - &system {role: system, content: "You answer in one sentence."}
      - {role: user, content: "Why is the sea salty?"}
  several turns:
    messages:
      - *system
      - {role: user, content: "Name a bird."}
      - {role: assistant, content: "The heron."}
      - {role: user, content: "And one that cannot fly?"}
  spaces and scripts:
    messages:
      - *system
      - {role: user, content: "  Größe: 12 345,6 m²\n\n\t東京 🙂 it's <b>\"so\"</b>  "}
  tools:
    tools: *tools
    messages:
      - *system
      - &weather {role: user, content: "What is the weather in Oslo?"}
  a tool's result:
    tools: *tools
    messages:
      - *system
      - *weather
      - role: assistant
        content: ""
        tool_calls:
          - {id: call12345, type: function, function: {name: get_weather, arguments: '{"city": "Oslo"}'}}
      - {role: tool, tool_call_id: call12345, content: "Snow, and four degrees below zero."}
